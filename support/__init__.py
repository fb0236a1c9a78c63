"""What every command needs: files, flags, the machine, and the package."""
