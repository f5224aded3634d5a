from aqueue.cli import main

main(prog_name="python -m aqueue")
