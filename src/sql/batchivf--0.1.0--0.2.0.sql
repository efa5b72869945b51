\echo Use "ALTER EXTENSION batchivf UPDATE" to load this file. \quit

-- CREATE EXTENSION runs this too, after the script of 0.1.0.
