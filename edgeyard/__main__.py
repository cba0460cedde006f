from edgeyard.cli import main

main()
