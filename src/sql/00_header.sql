\echo Use "CREATE EXTENSION batchivf" to load this file. \quit
