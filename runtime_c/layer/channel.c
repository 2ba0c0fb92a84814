#include "channel.h"

#include "requests.h"
#include <errno.h>
#include <fcntl.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

void channel_open(Channel *channel) {
  pthread_mutexattr_t recursive;
  pthread_mutexattr_init(&recursive);
  pthread_mutexattr_settype(&recursive, PTHREAD_MUTEX_RECURSIVE);
  pthread_mutex_init(&channel->lock, &recursive);
  channel->socket = -1;

  const char *path = secure_getenv("VKRUN_LAYER_SOCKET");
  struct sockaddr_un address = {.sun_family = AF_UNIX};
  if (!path || strlen(path) >= sizeof address.sun_path)
    return;
  strcpy(address.sun_path, path);
  /* It must not take the place of a standard stream that the application has closed. */
  int lowest = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
  channel->socket = fcntl(lowest, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
  close(lowest);
  struct ucred peer;
  socklen_t size = sizeof peer;
  if (TEMP_FAILURE_RETRY(connect(channel->socket, (struct sockaddr *)&address, sizeof address)) ||
      getsockopt(channel->socket, SOL_SOCKET, SO_PEERCRED, &peer, &size) || peer.uid != geteuid())
    channel_close(channel);
}

void channel_close(Channel *channel) {
  if (channel->socket >= 0)
    close(channel->socket);
  channel->socket = -1;
}

void channel_send(Channel *channel, const void *data, size_t size) {
  while (size && channel->socket >= 0) {
    ssize_t sent = TEMP_FAILURE_RETRY(send(channel->socket, data, size, MSG_NOSIGNAL));
    if (sent <= 0)
      channel_close(channel);
    else
      data = (const char *)data + sent, size -= sent;
  }
}

static void flush(Channel *channel) {
  channel_send(channel, channel->pending, channel->pending_bytes);
  channel->pending_bytes = 0;
}

static void append(Channel *channel, const void *data, size_t size) {
  if (size > sizeof channel->pending - channel->pending_bytes)
    flush(channel);
  if (size > sizeof channel->pending) {
    channel_send(channel, data, size);
  } else if (size) {
    memcpy(channel->pending + channel->pending_bytes, data, size);
    channel->pending_bytes += size;
  }
}

void report(Device *device, const char *name, const uint64_t *words, size_t count, const void *data,
            size_t size) {
  Channel *channel = &device->channel;
  struct {
    uint16_t name_bytes, words;
    uint32_t data_bytes;
  } header = {strlen(name), count, size};
  pthread_mutex_lock(&channel->lock);
  append(channel, &header, sizeof header);
  append(channel, name, header.name_bytes);
  append(channel, words, count * sizeof *words);
  append(channel, data, header.data_bytes);
  pthread_mutex_unlock(&channel->lock);
}

/* Fills `data`, and returns whether it could. A file that comes with the bytes goes to `file`. */
static bool receive(Channel *channel, void *data, size_t size, int *file) {
  while (size && channel->socket >= 0) {
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof *file)];
    struct msghdr message = {.msg_iov = &(struct iovec){data, size},
                             .msg_iovlen = 1,
                             .msg_control = control,
                             .msg_controllen = sizeof control};
    ssize_t received = TEMP_FAILURE_RETRY(recvmsg(channel->socket, &message, MSG_CMSG_CLOEXEC));
    if (received <= 0) {
      channel_close(channel);
      break;
    }
    if (CMSG_FIRSTHDR(&message))
      memcpy(file, CMSG_DATA(CMSG_FIRSTHDR(&message)), sizeof *file);
    data = (char *)data + received, size -= received;
  }
  return channel->socket >= 0;
}

/* Returns the next frame, which is empty if the channel is closed. */
static Answer receive_frame(Channel *channel, int *file) {
  uint64_t count;
  if (receive(channel, &count, sizeof count, file)) {
    uint64_t *words = calloc(count, sizeof *words);
    if (words && receive(channel, words, count * sizeof *words, file))
      return (Answer){words, count, 0};
    free(words);
    channel_close(channel);
  }
  return (Answer){0};
}

Answer ask(Device *device, const char *name, const uint64_t *words, size_t count) {
  Channel *channel = &device->channel;
  pthread_mutex_lock(&channel->lock);
  report(device, name, words, count, NULL, 0);
  flush(channel);
  for (;;) {
    int file = -1;
    Answer frame = receive_frame(channel, &file);
    Request request = take(&frame);
    if (request == ANSWER) {
      pthread_mutex_unlock(&channel->lock);
      return frame;
    }
    serve_request(device, request, &frame, file);
    if (file >= 0)
      close(file);
    free(frame.words);
  }
}
