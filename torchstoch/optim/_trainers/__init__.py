"""What the callbacks for Lightning and Transformers share."""
