"""Forecasting many time series with one global model."""
