"""What the environments that live on a server share: HTTP, a pool of servers, and the agent's turns."""
