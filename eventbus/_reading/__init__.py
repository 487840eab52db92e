"""Reading the formats that providers and libraries share. `eventbus.adapters` exports the parts that are for good."""
