from gradwire.optim.ddp_hook import ddp_hook as ddp_hook
