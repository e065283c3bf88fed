"""Documents, workbooks and archives. Each is unpacked once into plain files in the cache, which are read as usual."""
