from distlog.logger.arguments import schedule as schedule
