"""Image classification and segmentation."""
