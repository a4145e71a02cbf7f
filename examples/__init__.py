"""Programs that use corekernels."""
