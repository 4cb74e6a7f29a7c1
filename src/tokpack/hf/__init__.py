"""Builders as `datasets` knows them. Of these modules, a build from files imports only `recipes`."""
