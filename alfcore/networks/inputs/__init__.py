"""From observations to features: normalisers and encoders."""
