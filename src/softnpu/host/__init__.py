"""What a machine with a card has around torch_npu: npu-smi, CANN's folder and `acl`."""
