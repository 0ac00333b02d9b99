from trunkline_server.cli import main

main()
