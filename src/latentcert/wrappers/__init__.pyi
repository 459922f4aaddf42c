from .frame_skip import FrameSkip as FrameSkip
from .sheeprl import DreamerV3 as DreamerV3
from .stable_worldmodel import DinoWM as DinoWM
from .stable_worldmodel import LeWM as LeWM
from .tdmpc2 import TDMPC2 as TDMPC2
from .torchrl import TorchRL as TorchRL
from .torchrl import TorchRLDreamer as TorchRLDreamer
