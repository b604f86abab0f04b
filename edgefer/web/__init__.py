"""The web server and page rendering that the robot and the hub share."""
