"""Traffic lights on the SUMO simulator."""
