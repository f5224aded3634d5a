from aqueue.worker.command import main

main(prog_name="python -m aqueue.worker")
