from stream_rita.cli import main

main()
