"""The Alembic environment. It migrates the connection that `open_database` passes in the configuration."""

from alembic import context

context.configure(connection=context.config.attributes["connection"], render_as_batch=True)
context.run_migrations()
