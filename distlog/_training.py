"""The public names that a training script uses. Importing them imports torch."""

from distlog.collectives.gather import gather as gather
from distlog.collectives.reduce import Spread as Spread
from distlog.collectives.reduce import reduce as reduce
from distlog.collectives.reduce import spread as spread
from distlog.device.memory import peak_memory as peak_memory
from distlog.device.timer import Timer as Timer
from distlog.integrations.fabric import FabricLogger as FabricLogger
from distlog.integrations.samples import SampleLogger as SampleLogger
from distlog.job.errors import RankMismatchError as RankMismatchError
from distlog.job.errors import RankTimeoutError as RankTimeoutError
from distlog.job.ranks import is_rank_zero as is_rank_zero
from distlog.job.ranks import local_rank as local_rank
from distlog.job.ranks import rank as rank
from distlog.job.ranks import rank_zero_only as rank_zero_only
from distlog.job.ranks import rank_zero_print as rank_zero_print
from distlog.job.ranks import world_size as world_size
from distlog.logger.logger import Logger as Logger
from distlog.loop.evaluating import evaluating as evaluating
from distlog.loop.every import Every as Every
from distlog.loop.unpadded import unpadded as unpadded
from distlog.measure.grad_stats import grad_stats as grad_stats
from distlog.measure.streaming_means import StreamingMeans as StreamingMeans
from distlog.media.save import save_audio as save_audio
from distlog.media.save import save_images as save_images
from distlog.media.save import save_spectrogram as save_spectrogram
from distlog.media.save import save_video as save_video
