from .distributions import InflatedNormal as InflatedNormal
from .distributions import RandomSolution as RandomSolution
from .noise import AdditiveNoise as AdditiveNoise
from .noise import LocalErrorNoise as LocalErrorNoise
from .noise import Noise as Noise
from .noise import RandomSteps as RandomSteps
