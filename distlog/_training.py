"""The public names that a training script uses. Importing them imports torch."""

from distlog.job.device.clock import Timer as Timer
from distlog.job.device.memory import peak_memory as peak_memory
from distlog.job.ranks import is_rank_zero as is_rank_zero
from distlog.job.ranks import local_rank as local_rank
from distlog.job.ranks import rank as rank
from distlog.job.ranks import rank_zero_only as rank_zero_only
from distlog.job.ranks import rank_zero_print as rank_zero_print
from distlog.job.ranks import world_size as world_size
from distlog.logger.attach import attach as attach
from distlog.logger.fabric import FabricLogger as FabricLogger
from distlog.logger.logger import Logger as Logger
from distlog.logger.samples import SampleLogger as SampleLogger
from distlog.media.save import save_audio as save_audio
from distlog.media.save import save_images as save_images
from distlog.media.save import save_spectrogram as save_spectrogram
from distlog.media.save import save_video as save_video
from distlog.primitives.collectives.gather import gather as gather
from distlog.primitives.collectives.reduce import Spread as Spread
from distlog.primitives.collectives.reduce import reduce as reduce
from distlog.primitives.collectives.reduce import spread as spread
from distlog.primitives.evaluating import evaluating as evaluating
from distlog.primitives.grad_stats import grad_stats as grad_stats
from distlog.primitives.streaming_means import StreamingMeans as StreamingMeans
from distlog.primitives.unpadded import unpadded as unpadded
