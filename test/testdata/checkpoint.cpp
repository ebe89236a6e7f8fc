// Writes through a C++ stream, and then goes back to fill in a header.
#include <fstream>

int main() {
	std::ofstream out("stream");
	for (int i = 0; i < 500000; i++) {
		out << i << '\n';
	}
	out.seekp(0) << "header";
	out.close();
	return out.fail();
}
