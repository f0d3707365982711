"""Weight formats: quantize, pack into the matrix unit's tile order, unpack."""
