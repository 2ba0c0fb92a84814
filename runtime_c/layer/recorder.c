/* Recording the commands that vkrun adds to a command buffer. The numbers are those of channel.py. */
#include "requests.h"

typedef enum { OWN_COMMAND, BARRIER, COPY_BUFFER, COPY_IMAGE, FILL_BUFFER, COPY_QUERIES } Command;

/* Orders everything before it against everything after it, the host's reads included. */
static void full_barrier(Device *device, VkCommandBuffer commands) {
  VkMemoryBarrier barrier = {
      VK_STRUCTURE_TYPE_MEMORY_BARRIER, NULL, VK_ACCESS_MEMORY_WRITE_BIT,
      VK_ACCESS_MEMORY_READ_BIT | VK_ACCESS_MEMORY_WRITE_BIT | VK_ACCESS_HOST_READ_BIT};
  device->CmdPipelineBarrier(commands, VK_PIPELINE_STAGE_ALL_COMMANDS_BIT,
                             VK_PIPELINE_STAGE_ALL_COMMANDS_BIT | VK_PIPELINE_STAGE_HOST_BIT, 0, 1,
                             &barrier, 0, NULL, 0, NULL);
}

static void change_layout(Device *device, VkCommandBuffer commands, VkImage image,
                          VkImageSubresourceLayers part, VkImageLayout from, VkImageLayout to) {
  VkImageMemoryBarrier barrier = {
      VK_STRUCTURE_TYPE_IMAGE_MEMORY_BARRIER,
      .srcAccessMask = VK_ACCESS_MEMORY_WRITE_BIT,
      .dstAccessMask = VK_ACCESS_MEMORY_READ_BIT | VK_ACCESS_MEMORY_WRITE_BIT,
      .oldLayout = from,
      .newLayout = to,
      .srcQueueFamilyIndex = VK_QUEUE_FAMILY_IGNORED,
      .dstQueueFamilyIndex = VK_QUEUE_FAMILY_IGNORED,
      .image = image,
      .subresourceRange = {VK_IMAGE_ASPECT_COLOR_BIT, part.mipLevel, 1, part.baseArrayLayer,
                           part.layerCount}};
  if (from != to)
    device->CmdPipelineBarrier(commands, VK_PIPELINE_STAGE_ALL_COMMANDS_BIT,
                               VK_PIPELINE_STAGE_ALL_COMMANDS_BIT, 0, 0, NULL, 0, NULL, 1, &barrier);
}

/* Copies some layers of one mip level to a buffer, and leaves the image in its layout. */
static void copy_image(Device *device, VkCommandBuffer commands, const uint64_t *x) {
  VkImage image = x[0];
  VkImageLayout layout = x[1], readable = VK_IMAGE_LAYOUT_TRANSFER_SRC_OPTIMAL;
  VkBufferImageCopy region = {.imageSubresource = {x[2], x[3], x[4], x[5]},
                              .imageExtent = {x[6], x[7], x[8]},
                              .bufferOffset = x[10]};
  if (layout == VK_IMAGE_LAYOUT_GENERAL)
    readable = layout;
  change_layout(device, commands, image, region.imageSubresource, layout, readable);
  device->CmdCopyImageToBuffer(commands, image, readable, x[9], 1, &region);
  change_layout(device, commands, image, region.imageSubresource, readable, layout);
}

void record_commands(Device *device, VkCommandBuffer commands, Answer *answer) {
  static const int operand_counts[] = {
      [COPY_BUFFER] = 5, [COPY_IMAGE] = 11, [FILL_BUFFER] = 4, [COPY_QUERIES] = 5};
  for (uint64_t command; (command = take(answer)) != OWN_COMMAND && command <= COPY_QUERIES;) {
    uint64_t x[11];
    for (int i = 0; i < operand_counts[command]; i++)
      x[i] = take(answer);
    if (command == BARRIER)
      full_barrier(device, commands);
    else if (command == COPY_BUFFER)
      device->CmdCopyBuffer(commands, x[0], x[1], 1, &(VkBufferCopy){x[2], x[3], x[4]});
    else if (command == COPY_IMAGE)
      copy_image(device, commands, x);
    else if (command == FILL_BUFFER)
      device->CmdFillBuffer(commands, x[0], x[1], x[2], x[3]);
    else
      device->CmdCopyQueryPoolResults(commands, x[0], x[1], x[2], x[3], x[4], sizeof(uint64_t),
                                      VK_QUERY_RESULT_64_BIT | VK_QUERY_RESULT_WAIT_BIT);
  }
}
