//! Tests of the table, on files made byte by byte.
