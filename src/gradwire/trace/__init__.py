"""Records of where a job's time goes. Workers write them; the launcher and `gradwire report` read them."""
