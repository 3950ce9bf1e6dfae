"""What an operator sees and does, apart from how it is shown: status, problems, checks and actions."""
