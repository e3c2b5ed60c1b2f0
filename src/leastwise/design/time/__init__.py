"""Time series support: periods, lags and leads, and detection of time and panel columns."""
