"""Running compiled programs: their memory, the data that feeds them and the variables that they share."""
