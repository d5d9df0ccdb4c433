"""The node's side of training and evolution: it runs their processes and routes their packets.

`service.py` takes submissions, and `job.py` runs each job's leader. `processes.py` hosts workers
for any member's leader, and `router.py` connects them all. `__main__.py` is the child's side.
"""
