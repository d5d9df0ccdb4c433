"""Token ids and stage results in; batches and cache edits out."""
