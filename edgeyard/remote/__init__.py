"""Running a command on boards, over the system's ssh."""
