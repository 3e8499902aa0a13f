"""What the tasks that find things in photos share: boxes, masks, their metrics and drawings."""
