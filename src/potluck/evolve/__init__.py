"""Evolution on the cluster. All processes make the same noise, so only scores cross the network.

leader.py runs the generations, and keeps the search and its checkpoints in state.py. scoring.py has
each generation scored by the evaluators of pool.py, as dispatch.py decides. An evaluator is
worker.py around model.py. Both sides run the methods of search.py, on the noise of noise.py.
"""
