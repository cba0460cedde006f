"""Compiling a MyriadX blob: offline with OpenVINO 2021.4, or through Luxonis's service."""
