"""What a sum can show of one row: the counts that find rare cells, and the precision of losses."""
