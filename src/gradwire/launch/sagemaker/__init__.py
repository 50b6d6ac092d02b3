"""`gradwire run --on sagemaker`, which every host of a training job runs, and its rehearsal."""
