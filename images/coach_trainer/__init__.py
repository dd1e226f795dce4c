"""The half of coach that runs in the container: training and export, in PyTorch."""
