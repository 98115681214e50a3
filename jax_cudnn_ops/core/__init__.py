"""What every operation is made of. Nothing here knows a particular one."""
