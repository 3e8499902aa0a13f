// Send an image to `toolkit serve`, and print the predictions. It needs only POSIX sockets.
//
//     cmake -S . -B build && cmake --build build
//     build/client 127.0.0.1 8998 resnet50 cat.jpg

#include <netdb.h>
#include <sys/socket.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <fstream>
#include <iostream>
#include <iterator>
#include <memory>
#include <stdexcept>
#include <string>

namespace {

class Connection {
 public:
  Connection(const std::string& host, const std::string& port) {
    addrinfo wanted{}, *found = nullptr;
    wanted.ai_socktype = SOCK_STREAM;
    if (getaddrinfo(host.c_str(), port.c_str(), &wanted, &found) != 0) {
      throw std::runtime_error("there is no address " + host + ":" + port);
    }
    const std::unique_ptr<addrinfo, decltype(&freeaddrinfo)> owner(found, freeaddrinfo);
    for (const addrinfo* own = found; own; own = own->ai_next) {
      socket_ = socket(own->ai_family, own->ai_socktype, own->ai_protocol);
      if (socket_ >= 0 && connect(socket_, own->ai_addr, own->ai_addrlen) == 0) return;
      close(socket_);
    }
    throw std::runtime_error("nothing answers at " + host + ":" + port);
  }
  Connection(const Connection&) = delete;
  Connection& operator=(const Connection&) = delete;
  ~Connection() { close(socket_); }

  // A server that refuses early stops reading, and its answer says why.
  std::string Exchange(const std::string& request) const {
    for (size_t sent = 0; sent < request.size();) {
      const ssize_t count = write(socket_, request.data() + sent, request.size() - sent);
      if (count <= 0) break;
      sent += count;
    }
    std::string response;
    char buffer[1 << 14];
    for (ssize_t count; (count = read(socket_, buffer, sizeof buffer)) > 0;) {
      response.append(buffer, count);
    }
    return response;
  }

 private:
  int socket_ = -1;
};

std::string Predict(const std::string& host, const std::string& port, const std::string& model,
                    const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  if (!file) throw std::runtime_error(path + " cannot be read");
  const std::string image(std::istreambuf_iterator<char>(file), {});

  // With HTTP/1.0 the answer comes whole, and ends when the connection does.
  std::string head = "POST /v1/models/" + model + ":predict HTTP/1.0\r\n";
  head += "Content-Length: " + std::to_string(image.size()) + "\r\n";
  if (const char* key = std::getenv("TOOLKIT_API_KEY")) {
    head += "Authorization: Bearer " + std::string(key) + "\r\n";
  }
  const std::string response = Connection(host, port).Exchange(head + "\r\n" + image);
  const size_t end = response.find("\r\n\r\n");
  if (end == std::string::npos) throw std::runtime_error("the answer is not HTTP");
  const std::string body = response.substr(end + 4);
  if (response.compare(response.find(' ') + 1, 3, "200") != 0) throw std::runtime_error(body);
  return body;
}

}  // namespace

int main(int count, char** words) {
  if (count != 5) {
    std::cerr << "usage: client HOST PORT MODEL IMAGE\n";
    return 2;
  }
  std::signal(SIGPIPE, SIG_IGN);
  try {
    std::cout << Predict(words[1], words[2], words[3], words[4]) << "\n";
  } catch (const std::exception& error) {
    std::cerr << "Error: " << error.what() << "\n";
    return 1;
  }
}
