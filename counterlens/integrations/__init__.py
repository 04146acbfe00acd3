"""LangChain classes that wrap the graph."""
