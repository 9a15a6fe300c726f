"""What a fit returns, and what users do with it."""
