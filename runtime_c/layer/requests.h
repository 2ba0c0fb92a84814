/* What vkrun can have the layer do. The numbers are those of channel.py. */
#ifndef VKRUN_REQUESTS_H
#define VKRUN_REQUESTS_H

#include "channel.h"

/* The first word of each frame. Any number of requests may come before the answer. */
typedef enum {
  ANSWER,
  ALLOCATE_BLOCK,
  FREE_BLOCK,
  READ_HOST_MEMORY,
  CLEAR_HOST_MEMORY,
  CREATE_QUERY_POOL,
  RECORD_COMMAND_BUFFER,
  DESTROY_OBJECT,
} Request;

/* Carries out a request, and sends its reply if it has one. `file` came with it, or is -1. */
void serve_request(Device *device, Request request, Answer *operands, int file);
/* Stops the thread that lets vkrun look at blocks that it cannot map, if that was started. */
void stop_polling(Device *device);

/* Records the commands in an answer, up to the place of the application's own command. */
void record_commands(Device *device, VkCommandBuffer commands, Answer *answer);

#endif
