"""The weight sync, which moves a policy's new weights from its learner to the engines that sample from it.

weight_sync.py   the steps of a sync, as the driver runs them
routes.py        the list of transports, and the choice of one for an engine
transport.py     the interface that broadcast.py, ipc.py and object_store.py implement
"""
