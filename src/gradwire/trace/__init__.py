"""Records of what a job did, and when."""
