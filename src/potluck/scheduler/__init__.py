"""Scheduling without I/O: it takes token ids and logits, and gives batches and cache edits."""
