"""What detection and segmentation share: a backbone with an FPN, and labels that move with the image."""
