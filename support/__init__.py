"""What every command needs: files, flags, the choice of device, and the installed package."""
