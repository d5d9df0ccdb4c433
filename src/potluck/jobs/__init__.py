"""What training and evolution share.

channel.py and protocol.py carry messages between a job's processes. A leader keeps its workers in
pool.py and reports to the user through status.py. out.py and checkpoints.py own the job's `--out`
folder, and task.py runs the user's task file.
"""
