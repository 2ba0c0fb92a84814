/* Talking to vkrun. vkrun/devtools/applications/channel.py is the other end, and has the format. */
#ifndef VKRUN_CHANNEL_H
#define VKRUN_CHANNEL_H

#include "layer.h"

/* The words that vkrun has sent, and how many of them have been taken. */
typedef struct {
  uint64_t *words;
  size_t count, taken;
} Answer;

/* Connects to the vkrun that started this process, if one did. */
void channel_open(Channel *channel);
void channel_close(Channel *channel);
/* Sends bytes at once. Call it with the lock held. */
void channel_send(Channel *channel, const void *data, size_t size);

/* Queues a message. It is sent with the next question at the latest. */
void report(Device *device, const char *name, const uint64_t *words, size_t count, const void *data,
            size_t size);
/* Sends a message, serves vkrun's requests, and returns its answer, whose words the caller frees.
 * The answer is empty if vkrun has gone. */
Answer ask(Device *device, const char *name, const uint64_t *words, size_t count);

#define WORDS(...) (const uint64_t[]){__VA_ARGS__}, sizeof((uint64_t[]){__VA_ARGS__}) / 8
#define REPORT(device, name, ...) report(device, name, WORDS(__VA_ARGS__), NULL, 0)
#define REPORT_DATA(device, name, data, size, ...)                                                 \
  report(device, name, WORDS(__VA_ARGS__), data, size)
#define ASK(device, name, ...) ask(device, name, WORDS(__VA_ARGS__))

/* Returns the next word, or 0 if there is none. */
static inline uint64_t take(Answer *answer) {
  return answer->taken < answer->count ? answer->words[answer->taken++] : 0;
}

#endif
