from dynchain.configuration import *
